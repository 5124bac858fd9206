// A systolic array of ROWS x COLUMNS cells. This text is included twice: for the main array, and
// for the stem's.
//
// Each cycle a cell multiplies its byte by one of its weights, hands the byte to the cell on its
// right, and hands the sum to the cell below. A word therefore reaches cell (r, c) r + c cycles
// late. The compiler has rotated that cell's weights as far, so all cells read the same slot.
//
// The weights for a block of COLUMNS output channels fill one bank while the other is in use.

UNIT(NAME) {
    char filters[2][DEPTH * ROWS][COLUMNS];
    uint biases[2][COLUMNS], gains[2][COLUMNS];
    uchar shifts[2][COLUMNS];
    uchar arriving[ROWS * ROWS] = {0};  // shift registers that hold row r back by r cycles
    uchar bytes[ROWS * COLUMNS] = {0};
    int sums[(ROWS + 1) * COLUMNS] = {0};  // the top row stays zero
    int leaving[COLUMNS * COLUMNS] = {0};  // shift registers that line the columns up again
    int totals[COLUMNS] = {0};
    const int drain = ROWS + COLUMNS - 2;

    FOR_EACH_INSTRUCTION(ARRAY)
        const int passes = in.y.taps * in.x.taps * pieces(in.run, ROWS);
        const int words = in.target.height * in.target.width * passes;
        const int blocks = pieces(in.target.channels, COLUMNS);
        global const char *row = weights + in.weights;

        for (int block = -1; block < blocks; block++) {
            const int bank = block & 1, spare = !bank;
            const int loads = block + 1 < blocks ? HEADER_ROWS + passes * ROWS : 0;
            const int beats = block < 0 ? 0 : words + drain;
            int slot = 0, passes_out = 0;

            for (int cycle = 0; cycle < loads || cycle < beats; cycle++) {
                if (cycle < loads) {
                    PARALLEL for (int c = 0; c < COLUMNS; c++) {
                        uchar byte = row[c];
                        if (cycle >= HEADER_ROWS) filters[spare][cycle - HEADER_ROWS][c] = byte;
                        else if (cycle < 4) biases[spare][c] = biases[spare][c] << 8 | byte;
                        else if (cycle < 8) gains[spare][c] = gains[spare][c] << 8 | byte;
                        else shifts[spare][c] = byte;
                    }
                    row += COLUMNS;
                }
                if (cycle >= beats) continue;

                Word word = {{0}};
                if (cycle < words) TAKE(ARRAY, word);
                SHIFT(uchar, arriving, ROWS * ROWS, ROWS);
                PARALLEL for (int r = 0; r < ROWS; r++) arriving[r] = word.lane[r];
                SHIFT(uchar, bytes, ROWS * COLUMNS, 1);
                PARALLEL for (int r = 0; r < ROWS; r++) bytes[r * COLUMNS] = arriving[r * ROWS + r];

                PARALLEL for (int r = ROWS - 1; r >= 0; r--)
                    PARALLEL for (int c = 0; c < COLUMNS; c++)
                        sums[(r + 1) * COLUMNS + c] = sums[r * COLUMNS + c]
                            + (short)(bytes[r * COLUMNS + c] * filters[bank][slot * ROWS + r][c]);
                slot = slot + 1 == passes ? 0 : slot + 1;

                SHIFT(int, leaving, COLUMNS * COLUMNS, COLUMNS);
                PARALLEL for (int c = 0; c < COLUMNS; c++) leaving[c] = sums[ROWS * COLUMNS + c];
                if (cycle < drain) continue;

                PARALLEL for (int c = 0; c < COLUMNS; c++)
                    totals[c] += leaving[(COLUMNS - 1 - c) * COLUMNS + c];
                if (++passes_out == passes) {
                    // Here source.py puts give_bytes.cl, or in a ring give_sums.cl.
                    passes_out = 0;
                }
            }
        }
    END
}
