// The products of Winograd's F(4, 3) for an image of a few patches, with the weights transformed in
// registers as they arrive. Stored transformed, they would be four times as much to fetch, for too
// little use. An item computes one vector of outputs.
//   x  [6][6] planes, X_PLANE apart, of [PATCHES] rows of CHANNELS, X_ROW apart
//   w  [item][CHANNELS][3][3][LANES]
//   y  [6][6] planes, Y_PLANE apart, of [PATCHES] rows, Y_ROW apart
{% from "cpu/tile.cl" import prefetch %}
{% macro at_every_point(g) -%}
{
    {{ g % 0 }}, ({{ g % 0 }} + {{ g % 2 }}) + {{ g % 1 }}, ({{ g % 0 }} + {{ g % 2 }}) - {{ g % 1 }},
    ({{ g % 0 }} + 4.0f * {{ g % 2 }}) + 2.0f * {{ g % 1 }}, ({{ g % 0 }} + 4.0f * {{ g % 2 }}) - 2.0f * {{ g % 1 }}, {{ g % 2 }},
}
{%- endmacro %}
enum { PANEL = CHANNELS * 9 * LANES, AHEAD = 9 * LANES / 6 };
const float scales[6] = { {{ scales | join(", ") }} };
__global const float *ahead = w + (item + 1L) * PANEL;

UNROLL for (int i = 0; i < 6; i++) {
    vec sums[6][PATCHES];
    UNROLL for (int j = 0; j < 6; j++)
        UNROLL for (int m = 0; m < PATCHES; m++) sums[j][m] = 0.0f;

    __global const float *taps = w + (long)item * PANEL;
    ROLLED for (long k = 0; k < CHANNELS; k++, taps += 9 * LANES) {
        {{ prefetch("ahead") | indent(8) }}
        vec line[3];
        UNROLL for (int kx = 0; kx < 3; kx++) {
            const vec column[3] = {load(taps + kx * LANES), load(taps + (3 + kx) * LANES), load(taps + (6 + kx) * LANES)};
            const vec down[6] = {{ at_every_point("column[%d]") | indent(12) }};
            line[kx] = down[i];
        }
        const vec across[6] = {{ at_every_point("line[%d]") | indent(8) }};
        UNROLL for (int j = 0; j < 6; j++)
            UNROLL for (int m = 0; m < PATCHES; m++)
                sums[j][m] += x[(i * 6 + j) * X_PLANE + m * X_ROW + k] * across[j];
    }

    UNROLL for (int j = 0; j < 6; j++)
        UNROLL for (int m = 0; m < PATCHES; m++)
            store(y + (i * 6 + j) * Y_PLANE + m * Y_ROW + item * LANES, sums[j][m] * (scales[i] * scales[j]));
}
