// Applies the theme that the user chose, before the page is first drawn. With no choice, the system's holds.
document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
