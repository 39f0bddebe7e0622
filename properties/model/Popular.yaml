# Popular counts training visits, and has no model-specific settings.
MAX_ITEM_LIST_LENGTH: 1
