"""Who runs where and when. Pure: it is given the time, and sees only ids and integers."""
