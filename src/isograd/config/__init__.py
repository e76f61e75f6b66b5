"""Every option, declared once. Flags, YAML keys and the reference come from these models. No torch here."""
