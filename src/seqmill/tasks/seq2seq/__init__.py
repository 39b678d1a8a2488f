"""Translation, summarisation, and whatever else maps one text to another."""
