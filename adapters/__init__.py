"""Pure translation to and from other systems' formats."""
