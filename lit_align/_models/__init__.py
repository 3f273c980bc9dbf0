"""Loading models and tokenizers, with their adapters, towers and sharding."""
