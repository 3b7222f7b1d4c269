"""Recording what a model's layers took and gave, and comparing two such records."""
