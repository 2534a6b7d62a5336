"""What a product is and what it promises, as plain frozen values."""
