// The address of each view: `#/` or `#/NAME/VERSION/TAB`, of which the end may be left out.

export function currentRoute() {
  const [name, version, tab] = location.hash.slice(2).split("/");
  return { name, version, tab };
}

export const linkTo = ({ name, version, tab }) =>
  `#/${[name, version, tab].filter(Boolean).join("/")}`;
