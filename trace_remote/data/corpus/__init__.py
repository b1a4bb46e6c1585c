"""Reference paragraphs about subjects."""
