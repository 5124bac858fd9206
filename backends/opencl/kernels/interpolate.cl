// Each element of y mixes TAPS elements of x, along an axis whose elements are STRIDE apart.
//   indices, shares  [TAPS][COUNT], where COUNT is the size of that axis in y
{% from "elements.cl" import each_element, at with context %}
{% call each_element() %}
float sum = 0.0f;
for (int tap = 0; tap < TAPS; tap++) {
    const long entry = tap * COUNT + {{ at("indices") }};
    sum += shares[entry] * x[{{ at("x") }} + (long)indices[entry] * STRIDE];
}
y[{{ at("y") }}] = sum;
{% endcall %}
