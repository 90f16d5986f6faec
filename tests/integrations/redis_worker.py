"""One of several processes that spend a shared budget until it is gone. Prints its own usage."""

import asyncio
import sys

import executionkit as ek
from executionkit.integrations.redis import RedisBudget, RedisUnavailableError


async def main(redis_url, vendor_url, name, cap, lease_seconds):
    cap = ek.Budget(total_tokens=int(cap))
    budget = RedisBudget(redis_url, name, cap, lease_seconds=float(lease_seconds))
    provider = ek.Provider(vendor_url, "model", count_tokens=lambda messages, tools: 10)

    async def spend(kit):
        while True:
            try:
                await kit.complete(sys.argv[-1], max_tokens=100)
            except RedisUnavailableError:
                continue
            except ek.BudgetExhaustedError:
                return

    async with ek.Kit(provider, max_cost=budget) as kit:
        await asyncio.gather(*(spend(kit) for _ in range(8)))
    print(kit.usage.total_tokens)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:-1]))
