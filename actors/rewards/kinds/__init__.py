"""The built-in kinds. Each module is one `kind`, and defines one subclass of Rewarder."""
