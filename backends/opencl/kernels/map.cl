// A chain of element-wise steps on floats, a vector at a time.
{% from "elements.cl" import each_element, at with context %}
{% call each_element("LANES") %}
{% for name, view in views.items() if name != "y" %}
const vec {{ name }}_value = load_strided({{ name }} + {{ at(name) }}, {{ view.strides[-1] }}, LENGTH - i);
{% endfor %}
vec v = x_value;
{{ statements | join("\n") }}
store_strided(y + {{ at("y") }}, {{ views.y.strides[-1] }}, LENGTH - i, v);
{% endcall %}
