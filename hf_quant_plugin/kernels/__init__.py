"""Matrix products and row lookups on packed weights."""
