"""A worker process. Its name goes to the vendor as the model, so that a test can tell who asked."""

import asyncio
import sys

from temporalio.client import Client

import executionkit as ek
from executionkit.integrations.temporal import batch_worker

KEY = "sk-this-stays-on-the-worker"


async def main(address, task_queue, vendor_url, name):
    providers = {"vendor": ek.Provider(vendor_url, name, KEY)}
    client = await Client.connect(address)
    await batch_worker(client, providers, task_queue=task_queue).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
