"""WebDataset tars and Parquet files that are read as they are needed. docs/streaming.md describes them."""
