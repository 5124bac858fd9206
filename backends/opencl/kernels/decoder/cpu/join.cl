// An item finishes one head of a token whose segments had a tile each: see attend.cl.
const Split split = ((__global const Split *)(step + header(step)->splits))[item / HEADS];
Partial whole;
clear(&whole);
for (int tile = split.first; tile < split.first + split.count; tile++) {
    const Partial next = ((__global const Partial *)partials)[tile * HEADS + item % HEADS];
    extend(&whole, &next);
}
store_head(y, split.row, item % HEADS, &whole);
