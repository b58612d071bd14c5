"""Each module's `check` takes a ledger's `Facts`, adds to the counts, and yields the broken guarantees."""
