// Asks for an API key if the gateway has any, and says what the given key opens.

import { get, useKey } from "./api.js";
import { $, setText } from "./dom.js";

const NO_ADMIN_KEY = "The mesh isn't shown, since this gateway has no admin key.";

let refusal = ""; // This is why the last key wasn't taken. It stays until another is typed.
let access = null;

/** `client` and `admin` are each "open", "granted", "locked" or "closed". */
function describe({ client, admin }) {
  if (admin === "granted") return "Admin key accepted.";
  if (client === "open") return "Enter the admin key to see the mesh. The chat needs no key.";
  if (admin === "closed") {
    return `${client === "granted" ? "API key accepted." : "Enter an API key to chat."} ${NO_ADMIN_KEY}`;
  }
  if (client === "granted") return "API key accepted for the chat. Enter the admin key to see the mesh.";
  return "Enter an API key to chat, or the admin key to see the mesh too.";
}

/** Takes the reply of /access. */
export function showAccess(latest) {
  access = latest;
  const states = Object.values(access);
  $("unlock").hidden = states.every((state) => state === "open");
  $("unlock").classList.toggle("complete", !states.includes("locked"));
  $("locked").classList.toggle("error", Boolean(refusal));
  setText($("locked"), refusal || describe(access));
}

async function whyRefused(key) {
  // A header takes only printable ASCII, and so does the gateway's setting.
  const opened = /^[ -~]+$/.test(key) ? await get("access", key) : {};
  if (Object.values(opened).includes("granted")) return "";
  return access.client === "open" ? "That is not the admin key." : "That key is wrong.";
}

/** A wrong key leaves the earlier one in use. */
export function askForKey(onAccepted) {
  $("key").addEventListener("input", () => {
    refusal = "";
  });
  $("unlock").addEventListener("submit", async (event) => {
    event.preventDefault();
    const key = $("key").value.trim();
    if (!key) return;
    refusal = await whyRefused(key).catch((error) => `The key wasn't checked: ${error.message}.`);
    if (refusal) {
      showAccess(access);
      $("key").select();
      return;
    }
    $("key").value = "";
    useKey(key);
    onAccepted();
  });
}
