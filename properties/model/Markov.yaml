MAX_ITEM_LIST_LENGTH: 100000  # the whole history, which determines the visited venues
