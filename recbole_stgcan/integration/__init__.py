"""The hooks and adapters that let RecBole's own entry points run the built-in models."""
