"""What differs between transformers releases."""
