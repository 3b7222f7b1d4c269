"""Walking a model: choosing and swapping layers, giving them memory, and warming them up."""
