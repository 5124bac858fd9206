PARALLEL for (int c = 0; c < COLUMNS; c++) {
    long value = ((long)totals[c] + (int)biases[bank][c]) * (int)gains[bank][c];
    word.lane[c] = requantize(value, shifts[bank][c], in.clamp);
    totals[c] = 0;
}
GIVE(ARRAY, word);
