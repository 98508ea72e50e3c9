"""The training data pipeline: files to records, records to tokenized examples, and examples to packs."""
