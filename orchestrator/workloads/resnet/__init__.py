"""ResNet: much arithmetic for its parameters, so that it scales well."""
