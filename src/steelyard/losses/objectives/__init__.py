"""The objectives. Each module is a value of `objective` or of `negatives`, and names its class `OBJECTIVE`."""
