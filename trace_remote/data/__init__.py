"""Facts from files, and reference paragraphs about their subjects."""
