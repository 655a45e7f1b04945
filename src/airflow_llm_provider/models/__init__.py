"""A model as the task knows it: which weights it has, its files, and its tokenizer."""
