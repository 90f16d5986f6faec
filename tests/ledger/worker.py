"""One of several processes that spend a ledger's budgets in bursts.

Its clock is `offset` seconds ahead. For each line of input, it spends until it is refused.
"""

import asyncio
import sys
import time

import executionkit as ek
from executionkit.ledger import _redis

ZONE = "America/New_York"
HOUR, DAY, MONTH = ek.Budget(usd=0.3), ek.Budget(usd=0.5), ek.Budget(usd=0.7)


async def main(path, url):
    def alert(each):
        print(f"alert {each.window} {each.resets_at.timestamp()}", flush=True)

    ledger, real = ek.Ledger(path), time.time
    team = ledger.budget("team", hour=HOUR, day=DAY, month=MONTH, timezone=ZONE, on_alert=alert)
    provider = ek.Provider(url, "model", "key", price=ek.Price(30, 150))

    async def spend(kit):
        while True:
            try:
                await kit.complete("question", max_tokens=20)
            except ek.BudgetExhaustedError:
                return

    async with ek.Kit(provider, max_cost=team) as kit:
        while line := await asyncio.to_thread(sys.stdin.readline):
            time.time = lambda offset=float(line): real() + offset
            users = (kit.child(ledger.budget(f"user {n % 3}", day=DAY)) for n in range(8))
            await asyncio.gather(*map(spend, users))
            print("refused", flush=True)


if __name__ == "__main__":
    _redis.SILENT_SECONDS = 2
    asyncio.run(main(*sys.argv[1:]))
