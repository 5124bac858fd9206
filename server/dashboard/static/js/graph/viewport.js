// Panning and zooming by mouse, fingers and buttons.

const MOST_ZOOM = 2;
const DRAG_PX = 4;
const BUTTONS_PX = 36; // they lie over the frame's foot

/** Moves `scene`, which is `size` large, within `frame`. `onTap` gets what was clicked. */
export function viewport(frame, scene, size, onTap) {
  let [x, y, zoom] = [0, 0, 1];
  const fitting = () =>
    Math.min(1, frame.clientWidth / size.width, (frame.clientHeight - BUTTONS_PX) / size.height);

  function apply() {
    // Some of the graph always stays in view.
    const within = (value, outer, inner) => Math.min(outer / 2, Math.max(outer / 2 - inner, value));
    x = within(x, frame.clientWidth, size.width * zoom);
    y = within(y, frame.clientHeight, size.height * zoom);
    scene.setAttribute("transform", `translate(${x} ${y}) scale(${zoom})`);
    frame.classList.toggle("far", zoom < 0.45);
  }

  function zoomBy(factor, atX = frame.clientWidth / 2, atY = frame.clientHeight / 2) {
    const next = Math.min(MOST_ZOOM, Math.max(fitting(), zoom * factor));
    [x, y, zoom] = [atX - ((atX - x) * next) / zoom, atY - ((atY - y) * next) / zoom, next];
    apply();
  }

  function centre(point, wanted) {
    zoom = wanted;
    [x, y] = [frame.clientWidth / 2 - point.x * zoom, frame.clientHeight / 2 - point.y * zoom];
    apply();
  }

  function local(event) {
    const box = frame.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  }

  const pointers = new Map();
  let [pressed, moved] = [null, 0];
  frame.addEventListener("pointerdown", (event) => {
    if (!pointers.size) [pressed, moved] = [event.target, 0];
    pointers.set(event.pointerId, local(event));
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", (event) => {
    const [old, now] = [pointers.get(event.pointerId), local(event)];
    if (!old) return;
    const other = [...pointers.values()].find((place) => place !== old);
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    pointers.set(event.pointerId, now);
    moved += distance(old, now);
    if (other) return zoomBy(distance(now, other) / (distance(old, other) || 1), ...other);
    [x, y] = [x + now[0] - old[0], y + now[1] - old[1]];
    apply();
  });
  frame.addEventListener("pointerup", () => moved < DRAG_PX && onTap(pressed));
  frame.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
  frame.addEventListener("wheel", (event) => {
    // Until the graph is clicked, the wheel scrolls the page past it.
    if (!event.ctrlKey && document.activeElement !== frame) return;
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / (event.ctrlKey ? 100 : 400)), ...local(event));
  });

  return {
    zoomBy,
    fit: () =>
      centre({ x: size.width / 2, y: (size.height + BUTTONS_PX / fitting()) / 2 }, fitting()),
    /** Brings a point into view, close enough to read. */
    reveal(point) {
      const isIn = (at, outer) => at > 0.12 * outer && at < 0.88 * outer;
      const isSeen =
        isIn(x + point.x * zoom, frame.clientWidth) && isIn(y + point.y * zoom, frame.clientHeight);
      if (zoom < 0.6) centre(point, 0.9);
      else if (!isSeen) centre(point, zoom);
    },
  };
}
