"""Training, validation and test splits, hold-outs and folds, for records that are whole or streamed."""
