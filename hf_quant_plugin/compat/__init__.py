"""What differs between transformers releases, and what older model code expects of them."""
