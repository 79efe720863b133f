"""The tensor-level IR: a frozen, typed, functional graph over a small integer algebra."""
