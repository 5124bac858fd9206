{#
  Keeps an outlier from spoiling its neighbours in a patch of Winograd.

  Every output of a patch is a sum of terms from the whole patch, most of which cancel. An outlier's
  terms leave their rounding errors behind, and those of a NaN or an infinity never cancel. So the
  kernels add up the size of each pixel's results as they store them, and where one pixel is far
  smaller than the rest, they compute the patch again from the plain weights.

    plain  [panel][KERNEL_H][KERNEL_W][CHANNELS][PLAIN_VECTORS * LANES]
    zeros  [CHANNELS], read in place of a pixel that lies in the padding

  Import these macros with context.
#}

{# Applies the epilogue to `v`, and adds its size before any activation to `size`. #}
{% macro finish_and_measure(size) %}
{% set biased = 1 if "bias" in epilogue.reads else 0 %}
{{ epilogue.statements[:biased] | join }}
{{ size }} += absolute({{ "first_lanes(v, COLUMNS - column, 0.0f)" if COLUMNS % LANES else "v" }});
{{ epilogue.statements[biased:] | join("\n") }}
{%- endmacro %}

{#
  Computes a patch of `pixels` again, unless their `sizes` are alike. `place` tells whether pixel `p`
  `exists`, its `row` in y, and the `line` and the `pixel` at which its window starts in the `image`.
  That is `height` x `width` pixels, `stride` apart.
#}
{% macro mend(sizes, pixels, image, height, width, stride) %}
{% set place = caller() | trim %}
vec total = 0.0f, least = INFINITY;
UNROLL for (int p = 0; p < {{ pixels }}; p++) {
    {{ place | indent }}
    const vec size = plus_of_lanes({{ sizes }}[p]);
    total += size;
    if (exists) least = MIN(size, least);
}
const lanes excess = {total - (float)CONTRAST * least};

if (__builtin_expect(!(excess.lane[0] <= 0.0f && excess.lane[0] > -INFINITY), 0)) {
    enum { AT_ONCE = MIN({{ pixels }}, 4), PLAIN_WIDTH = PLAIN_VECTORS * LANES };
    ROLLED for (int start = 0; start < COLUMNS; start += PLAIN_WIDTH)
    ROLLED for (int some = 0; some < {{ pixels }}; some += AT_ONCE) {
        vec sums[AT_ONCE][PLAIN_VECTORS];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            UNROLL for (int n = 0; n < PLAIN_VECTORS; n++) sums[i][n] = 0.0f;

        __global const float *right = plain + (long)start * (KERNEL_H * KERNEL_W * CHANNELS);
        ROLLED for (int tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
            __global const float *taps[AT_ONCE];
            UNROLL for (int i = 0, p = some; i < AT_ONCE; i++, p++) {
                {{ place | indent(16) }}
                const int down = line + tap / KERNEL_W, across = pixel + tap % KERNEL_W;
                const bool inside = (uint)down < {{ height }} && (uint)across < {{ width }};
                taps[i] = inside ? {{ image }} + (down * {{ width }} + across) * {{ stride }} : zeros;
            }
            ROLLED for (long k = 0; k < CHANNELS; k++, right += PLAIN_WIDTH)
                UNROLL for (int i = 0; i < AT_ONCE; i++)
                    UNROLL for (int n = 0; n < PLAIN_VECTORS; n++) sums[i][n] += taps[i][k] * load(right + n * LANES);

            // Sums that are all NaN stay so. This keeps an image that is full of them from being slow.
            vec numbers = 0.0f;
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                UNROLL for (int n = 0; n < PLAIN_VECTORS; n++) numbers = sums[i][n] == sums[i][n] ? (vec)1.0f : numbers;
            const lanes count = {plus_of_lanes(numbers)};
            if (count.lane[0] == 0.0f) break;
        }

        vec results[AT_ONCE][PLAIN_VECTORS];  // a copy, as in tile.cl
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            UNROLL for (int n = 0; n < PLAIN_VECTORS; n++) results[i][n] = sums[i][n];
        ROLLED for (int i = 0, p = some; i < AT_ONCE; i++, p++) {
            {{ place | indent(12) }}
            ROLLED for (long n = 0, column = start; exists && n < PLAIN_VECTORS && column < COLUMNS; n++, column += LANES) {
                vec v = results[i][n];
                {{ epilogue.statements | join("\n") | indent(16) }}
                store_within(y + row * Y_ROW, column, COLUMNS, v);
            }
        }
    }
}
{%- endmacro %}
