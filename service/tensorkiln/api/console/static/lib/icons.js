// Line icons on a grid of 24.

import { svg } from "./dom.js";

const PATHS = {
  alert: "M12 4 2.5 20h19zM12 10v4M12 17v.1",
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6 6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11m-4.5-4 4.5 4.5 4.5-4.5M4 20h16",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5",
  fit: "M4 9V4h5m6 0h5v5m0 6v5h-5m-6 0H4v-5",
  key: "M11 12a4 4 0 1 0-8 0 4 4 0 0 0 8 0h10v4m-4-4v3",
  menu: "M4 7h16M4 12h16M4 17h16",
  minus: "M5 12h14",
  play: "M7 4.5v15l12-7.5z",
  plus: "M5 12h14M12 5v14",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
  upload: "M12 15V4M7.5 8.5 12 4l4.5 4.5M4 20h16",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
