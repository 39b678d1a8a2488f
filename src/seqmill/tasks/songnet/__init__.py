"""`task=songnet`: writing text to a rigid form."""
