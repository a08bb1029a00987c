"""`shield`: rows for a proved law, which let a network act while the law can still recover."""
