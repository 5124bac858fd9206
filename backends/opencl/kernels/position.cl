// The position of the largest or the smallest element in each line of x.
{% from "lines.cl" import each_line with context %}
{% call each_line() %}
float best = x[x_line];
int position = 0;
for (int i = 1; i < LENGTH; i++) {
    const float value = x[x_line + i * {{ inner.x.strides[0] }}];
    if (value {{ beats }} best) best = value, position = i;
}
y[y_line] = position;
{% endcall %}
