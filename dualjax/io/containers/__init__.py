"""Kinds of file, each opened as named columns or as lines of text."""
