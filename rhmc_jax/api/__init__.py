"""The public functions, which validate arguments and call the layers below."""
