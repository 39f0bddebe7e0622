MAX_ITEM_LIST_LENGTH: 1  # FPMC reads only the last venue
