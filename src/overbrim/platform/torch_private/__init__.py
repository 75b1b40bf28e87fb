"""Every private torch name that Overbrim uses, so that an upgrade breaks one package."""
