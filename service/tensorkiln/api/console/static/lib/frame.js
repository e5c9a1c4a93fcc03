// What the console and the API reference share: the top bar, the side bar and the theme.

import { askForKey } from "./dialogs.js";
import { fill, h } from "./dom.js";
import { button, iconButton } from "./widgets.js";

const THEME_ITEM = "tensorkiln theme";
const { dataset } = document.documentElement;

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (dataset.theme || preferred) === "dark" ? "light" : "dark";
  // Back at the system's own choice, the page follows the system again.
  dataset.theme = theme === preferred ? "" : theme;
  localStorage.setItem(THEME_ITEM, dataset.theme);
}

/** Fills the page and returns its main element. */
export function frame(current, sidebar) {
  dataset.theme = localStorage.getItem(THEME_ITEM) ?? "";
  const main = h("main", { tabindex: -1 });
  const menu = iconButton("Menu", () => (menu.ariaExpanded = menu.ariaExpanded !== "true"), "menu");
  const closeMenu = () => (menu.ariaExpanded = false);
  menu.classList.add("menu");
  closeMenu();
  addEventListener("hashchange", closeMenu);

  const link = (label, href) =>
    h("a", { href, "aria-current": label === current && "page" }, label);
  fill(
    document.body,
    h("button.skip", { onclick: () => main.focus() }, "Skip to content"),
    h(
      "header.top",
      menu,
      h("a.brand", { href: "./#/" }, h("img", { src: "console/icon.svg", alt: "" }), "tensorkiln"),
      h("nav", { "aria-label": "Pages" }, link("Models", "./#/"), link("API", "docs")),
      iconButton("Switch theme", switchTheme, "theme"),
      button("Key", askForKey, "key"),
    ),
    h("aside.side", { onclick: ({ target }) => target.closest("a") && closeMenu() }, sidebar),
    main,
  );
  return main;
}
