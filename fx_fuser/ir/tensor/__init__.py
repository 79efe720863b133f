"""The tensor IR: a frozen, typed, functional graph in which every view is an index map."""
