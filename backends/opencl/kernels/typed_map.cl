// One element-wise operation on inputs of any types, an element at a time.
{% from "elements.cl" import each_element, at with context %}
{% call each_element() %}
{% for type in types %}
const {{ type }} {{ "abc"[loop.index0] }} = x{{ loop.index0 }}[{{ at("x%d" % loop.index0) }}];
{% endfor %}
y[{{ at("y") }}] = ({{ expression }}){{ " != 0" if boolean }};
{% endcall %}
