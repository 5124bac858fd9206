{#
  What becomes of a product's sums. `left` and `right` are those of `row` in the two sides of
  `panel`, from the column `lane` of each.
#}
const int column = panel * 2 * SIDE + lane;
{% if has_bias %}
left += load(bias + column);
right += load(bias + column + SIDE);
{% endif %}
{% if finish == "heads" %}
// The sides of a panel of queries or keys are the values that the rotary embedding turns together.
enum { PANELS_IN_HEAD = HEAD_WIDTH / (2 * SIDE) };
const Token token = tokens(step)[row];
const int head = panel / PANELS_IN_HEAD, place = column % HEAD_WIDTH;
{% if has_rotary %}
if (head < HEADS + KV_HEADS) {
    __global const float *waves = rotary + (long)token.position * HEAD_WIDTH + place;
    const vec cosines = load(waves), sines = load(waves + SIDE), first = left;
    left = first * cosines - right * sines;
    right = right * cosines + first * sines;
}
{% endif %}
const int block = step[token.blocks + token.position / BLOCK_TOKENS], slot = token.position % BLOCK_TOKENS;
if (head < HEADS) {
    store(y + row * (HEADS * HEAD_WIDTH) + column, left);
    store(y + row * (HEADS * HEAD_WIDTH) + column + SIDE, right);
} else if (head < HEADS + KV_HEADS) {
    __global cached *keys = cache + keys_at(block, head - HEADS) + place * BLOCK_TOKENS + slot;
    store_cached(keys, BLOCK_TOKENS, left);
    store_cached(keys + SIDE * BLOCK_TOKENS, BLOCK_TOKENS, right);
} else {
    __global cached *values = cache + keys_at(block, head - HEADS - KV_HEADS) + HEAD_SIZE + slot * HEAD_WIDTH + place;
    store_cached(values, 1, left);
    store_cached(values + SIDE, 1, right);
}
{% elif finish == "gated" %}
store(y + at(row, panel * SIDE + lane, COLUMNS), {{ activation }}(left) * right);
{% elif finish == "activated" %}
store(y + at(row, column, COLUMNS), {{ activation }}(left));
store(y + at(row, column + SIDE, COLUMNS), {{ activation }}(right));
{% elif finish == "residual" %}
const int place = at(row, column, COLUMNS);
store(y + place, load(stream + place) + left);
store(y + place + SIDE, load(stream + place + SIDE) + right);
{% else %}
store(y + row * COLUMNS + column, left);
store(y + row * COLUMNS + column + SIDE, right);
{% endif %}
