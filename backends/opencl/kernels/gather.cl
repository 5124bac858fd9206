// Looks x up along an axis of SIZE elements, STRIDE apart. A negative index counts from the end.
// One that is out of range reads the first element, and the runtime then fails the run.
{% from "elements.cl" import each_element, at with context %}
{% call each_element() %}
const long given = indices[{{ at("indices") }}], index = given < 0 ? given + SIZE : given;
y[{{ at("y") }}] = x[{{ at("x") }} + (index >= 0 && index < SIZE ? index : 0) * STRIDE];
{% endcall %}
