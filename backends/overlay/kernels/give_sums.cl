// In a ring, `all_reduce` rounds the sums, once the other engines' have been added.
Partial partial;
PARALLEL for (int c = 0; c < COLUMNS; c++) {
    partial.sums.lane[c] = totals[c];
    partial.scaling.biases[c] = biases[bank][c];
    partial.scaling.gains[c] = gains[bank][c];
    partial.scaling.shifts[c] = shifts[bank][c];
    totals[c] = 0;
}
write_channel_intel(partials[ENGINE], partial);
