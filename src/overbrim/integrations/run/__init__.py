"""``overbrim run``: the stock libraries' classes, made Overbrim's as each is imported."""
