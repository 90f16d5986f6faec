"""A job that a test kills. Its arguments are `API URL JOURNAL ROWS [REDIS]`."""

import json
import sys
from functools import partial

from executionkit import Budget, Journal, Ledger, batch_sync, consensus, scope
from tests.vendor_batches.conftest import batched

CAP = Budget(usd=4)

if __name__ == "__main__":
    api, url, path, count, *redis = sys.argv[1:]
    shared = None
    if redis[1:] == ["ledger"]:
        shared = Ledger(redis[0]).budget(path, day=CAP)
    elif redis:
        from executionkit.integrations.redis import RedisBudget

        shared = RedisBudget(redis[0], path, CAP, lease_seconds=1)
    rows = [f"row {number}" for number in range(int(count))]
    vote = partial(consensus, num_samples=12, confidence=0.95, min_agreement=0)
    with Journal(path) as journal, scope(CAP, journal=journal) as books:
        result = batch_sync(batched(api, url), rows, vote, max_tokens=16, max_cost=shared)
    samples = [len(each.result.metadata["samples"]) for each in result.value]
    usage = books.usage
    print(json.dumps([sum(samples), str(usage.usd), bool(usage.unconfirmed), str(result.cost.usd)]))
