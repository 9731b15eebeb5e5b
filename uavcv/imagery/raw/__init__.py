"""Camera RAW development. LibRaw unpacks the sensor data, and this package processes it."""
