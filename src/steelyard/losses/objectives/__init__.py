"""The objectives. Each module is a value of the setting `negatives`, and names its class `OBJECTIVE`."""
